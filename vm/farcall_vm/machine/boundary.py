"""What happens to values as they enter and leave the machine, so that no two calls share state."""

from farcall_vm.devices.access import frozen, is_writable
from farcall_vm.devices.pool import lender_of
from farcall_vm.dtypes import Array


def _copy(array: Array) -> Array:
    """Counted if the original is."""
    if (pool := lender_of(array)) is None:
        return array.copy()
    copy = pool.allocate(array.nbytes, zeroed=False).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Lease:
    """The writable tensors, such as a session's handles, that one call sees as read-only."""

    __slots__ = ("_owners", "originals")

    def __init__(self) -> None:
        # By the id of the read-only view, which is kept so that nothing else can take its id.
        self.originals: dict[int, tuple[Array, Array]] = {}
        self._owners: set[int] = set()

    def admit(self, array: Array) -> Array:
        view = frozen(array)
        if view is not array:
            self.originals[id(view)] = array, view
            self._owners.add(id(view.base))
        return view

    def detach(self, array: Array) -> Array:
        """A result that stays as it is when a later call writes to one of these tensors."""
        return _copy(array) if id(array.base) in self._owners else array

    def snapshot(self, array: Array) -> Array:
        return _copy(array) if is_writable(array) else self.detach(array)
