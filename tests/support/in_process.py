"""Searching a made-up machine from the test's own process.

The search only reads files, so it needs no process of its own. Tests that are about loading, or
about an error's fix, use `World.preload` and `World.error` instead.
"""

import platform
from pathlib import Path

from ortboot._libraries import resolver
from ortboot._libraries.plan import LibraryRequest
from ortboot._system import ort_install
from ortboot._system.host import Host


def host_of(world, python_path=(), processor=None, **env):
    """Return the Host that a new process in the world would have, given more variables."""
    return Host(
        system="linux",
        processor=processor or platform.machine(),
        env={name: str(value) for name, value in {**world.env, **env}.items()},
        python_path=tuple(map(str, (*python_path, world.site))),
        prefixes=(str(world.prefix),),
        root=str(world.root),
    )


def resolve(world, search_paths=(), cudnn=True, tensorrt=False, **host_arguments):
    """Return the resolution for the world's ONNX Runtime."""
    host = host_of(world, **host_arguments)
    ort = ort_install.read(host, str(world.capi.parent))
    return resolver.resolve(LibraryRequest.from_arguments(search_paths, cudnn, tensorrt), host, ort)


def libraries_of(resolution):
    """Return {name: (path, source)} for a resolution, which must have no problems."""
    assert resolution.problems == ()
    return {name: (Path(path), source) for name, path, source in resolution.plan.libraries}


def chosen(world, **arguments):
    """Return {name: (path, source)} for the libraries that `preload` would load."""
    return libraries_of(resolve(world, **arguments))


def notes(world, **arguments):
    """Return the notes of a search that finds no problem, as one text."""
    resolution = resolve(world, **arguments)
    assert resolution.problems == ()
    return " ".join(resolution.plan.notes)


def refusal(world, **arguments):
    """Return the problem that `preload` would raise."""
    problems = resolve(world, **arguments).blocking_problems
    assert problems, "the search found no problem"
    return problems[0]
