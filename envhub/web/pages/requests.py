"""What several pages do with a request: find nothing, or show one page of many."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from envhub.errors import InputError

PageNumber = Annotated[int, Field(ge=1)]


class NotFound(InputError):
    """The address names something that is not in the store."""


@dataclass(frozen=True)
class Paging:
    total: int
    size: int
    asked: int = 1

    @property
    def last(self) -> int:
        return max(math.ceil(self.total / self.size), 1)

    @property
    def number(self) -> int:
        """The last page stands in for any past it, as episodes may go while a link stays."""
        return min(self.asked, self.last)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size
