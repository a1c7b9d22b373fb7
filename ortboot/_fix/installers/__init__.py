"""What is particular to each installer. Each module has two functions.

`drafts(job)` yields ways to do a job, best first, and uses no network. `resolve(draft, job)` has
the installer try one and returns the plan, or raises Unresolved. `project` has what uv and Poetry
share.
"""
