"""The former name of `LocalGroup`."""

from treadle.runner.parallel.local_group import LocalGroup

Neighbours = LocalGroup
