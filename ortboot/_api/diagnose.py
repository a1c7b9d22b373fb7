"""`diagnose`: every finding at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ortboot._api.explain import ExplainFailures, errors_for
from ortboot._doctor.examine import Question
from ortboot._doctor.findings import Findings
from ortboot._doctor.gather import gather
from ortboot._doctor.report import Report
from ortboot._errors import Failure, root_cause_first
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import defaults
from ortboot._ort import request as requests
from ortboot._ort.model import as_source
from ortboot._ort.options import as_device
from ortboot._process import child, choice, sessions, state

if TYPE_CHECKING:
    from ortboot._gpu.devices import DeviceId
    from ortboot._libraries.plan import Paths


def diagnose(
    model: Any = None,
    device_id: DeviceId = 0,
    *,
    provider_options: Any = None,
    search_paths: Paths = (),
) -> Report:
    """Check the installation, the driver, the GPU and, if given, where a model's nodes run and why.

    Whatever can crash or hang is run in a child process, so this one stays safe to fork.
    """
    asked = question(model, device_id, provider_options, search_paths)
    return report_of(asked, find(asked))


def question(
    model: object, device_id: object, provider_options: object = None, search_paths: Paths = ()
) -> Question:
    with ExplainFailures():
        release = sessions.release(state.current())
        device = as_device(device_id) or None  # the default gives way to one in the options
        source = None if model is None else as_source(model)
        given = requests.collect(None, provider_options)
        request = requests.build(given, device, tensorrt=False, release=release)
        request = defaults.added_to(request, release, sess_options=None).without_addresses()
        wanted = LibraryRequest.from_arguments(search_paths, request.cudnn, request.tensorrt)
        try:
            number, no_such_gpu = choice.number_of(state.current(), request.device), None
        except Failure as failure:  # a finding, as for a number that no GPU has
            if failure.problem.code == "bad-option":
                raise
            number, no_such_gpu = 0, failure.problem
        return Question(number, source, request.on(number).providers, wanted, no_such_gpu)


def find(asked: Question, *, try_cpu: bool = False, tick: child.Tick | None = None) -> Findings:
    with ExplainFailures(asked.libraries):
        return gather(state.current(), asked, try_cpu, tick)


def report_of(asked: Question, findings: Findings) -> Report:
    with ExplainFailures(asked.libraries):
        problems = [problem._replace(referral="") for problem in findings.problems]
        errors = errors_for(root_cause_first(problems), asked.libraries, findings.target)
        return Report(**vars(findings.facts), problems=errors)
