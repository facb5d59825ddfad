"""The files that `Cohort.save` writes."""

import os

from irregular_data.cohort import Cohort
from irregular_data.errors import lists_options
from irregular_data.storage import open_cohort


@lists_options
def load_cohort(path: str | os.PathLike[str], *, mapped: bool = False) -> Cohort:
    """Reopen what `Cohort.save` wrote. Loading runs no code from the file.

    Args:
        path: The saved file.
        mapped: Leave the events on disk until they are used. The file must then stay as it is.

    Returns:
        The cohort as it was saved.

    Example:
        >>> cohort.save("icu.cohort")
        >>> len(cdeite.load_cohort("icu.cohort"))
        16
    """
    return open_cohort(Cohort, path, mapped)
