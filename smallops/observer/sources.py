"""The expressions by which a captured call came to its objects, such as `self.net.scale`. Messages show them."""

from smallops.observer import objects

# Sources leave these dicts out: `self.net` says more than `self._modules['net']`.
_NAMESPACES = (".__dict__", "._modules", "._parameters", "._buffers")


class Sources:
    def __init__(self, known: dict[int, str] | None = None) -> None:
        self._known = dict(known or {})  # by id
        self._unnamed: set[int] = set()

    def copy(self) -> "Sources":
        return Sources(self._known)

    def put(self, item: object, source: str) -> None:
        self._known[id(item)] = source

    def put_if_new(self, item: object, source: str) -> None:
        self._known.setdefault(id(item), source)

    def put_unless_awaited(self, item: object, source: str) -> None:
        if id(item) not in self._unnamed or id(item) not in self._known:
            self.put(item, source)

    def await_name(self, item: object) -> None:
        """Mark an object's source as temporary, until the object is seen as some function's parameter."""
        self._unnamed.add(id(item))

    def name(self, item: object, parameter: str) -> None:
        if id(item) in self._unnamed:
            self._unnamed.remove(id(item))
            self.put(item, parameter)

    def of(self, item: object) -> str:
        if issubclass(type(item), type):
            return vars(type)["__name__"].__get__(item)
        return self._known.get(id(item), f"a {type(item).__name__}")

    def of_contents(self, container: object) -> str:
        return self.of(container).removesuffix(".__dict__")

    def of_item(self, container: object, key: object) -> str:
        source = self.of(container)
        if type(key) is str and key.isidentifier() and source.endswith(_NAMESPACES):
            return f"{source.rpartition('.')[0]}.{key}"
        if type(key) is str and key.isdigit() and source.endswith("._modules"):
            return f"{source.rpartition('.')[0]}[{key}]"
        return f"{source}[{repr(key) if type(key) in objects.PLAIN_ATOMS else self.of(key)}]"
