"""The sitecustomize of an environment, which that of `ortboot run` must not displace."""

MARK = 5
