"""Hides an optional package from jsonschema, which Altair and Jupyter import.

It builds its parsers on import, in over a second of every kernel, for a format that nothing here checks.
"""

raise ImportError("the tests leave rfc3987_syntax out")
