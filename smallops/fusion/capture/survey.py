"""Finds a call's other obstacles once its recording has failed, so that one warning can list them all."""

from collections.abc import Callable

from smallops.fusion.capture.errors import Obstacle, UnrecordableError
from smallops.fusion.capture.python.libraries import Place, user_place

_MAX_OBSTACLES = 10


class Survey:
    """It only looks. A line gets one mention, since what follows an obstacle there is most likely part of it."""

    def __init__(self) -> None:
        self.obstacles: list[Obstacle] = []
        self._places: set[Place | None] = set()

    def begin(self, first: Place | None) -> None:
        self._places.add(first)

    def add(self, reason: str) -> None:
        if self._places and len(self.obstacles) < _MAX_OBSTACLES and (place := user_place()) not in self._places:
            self._places.add(place)
            self.obstacles.append(Obstacle(reason, place))

    def look(self, check: Callable[..., object], *args: object) -> None:
        try:
            check(*args)
        except UnrecordableError as error:
            self.add(str(error))
