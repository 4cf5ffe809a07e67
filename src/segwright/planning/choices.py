from pydantic import ValidationError

from segwright.errors import InputError
from segwright.planning.settings import per_axis as per_axis


def contradiction(error: ValidationError) -> InputError:
    first = error.errors()[0]
    where = "".join(f"{part}: " for part in first["loc"][:1])
    return InputError(
        f"The settings do not fit together: {where}{first['msg'].removeprefix('Value error, ')}. "
        "Change them, or leave some out."
    )
