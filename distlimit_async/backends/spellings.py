"""How people write a store's URL, whichever store it is."""

import re

# Frameworks name their driver after a plus sign.
POSTGRES_SCHEME = re.compile(r"(jdbc:)?(postgres(ql)?|postgis|pgsql|psql)(\+\w+)?", re.IGNORECASE)

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def unwrapped(url: str) -> str:
    """Without the spaces and quotes that some readers of an env file leave around a value."""
    url = url.strip()
    return url[1:-1].strip() if url[:1] in ("'", '"') and url[-1] == url[0] else url


def is_true(option: str, value: str) -> bool:
    if (answer := _BOOLEANS.get(value.strip().lower())) is None:
        raise ValueError(f"the URL's {option} must be true or false, not {value!r}")
    return answer
