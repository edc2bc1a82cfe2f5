"""Runs a subject on cases, judges it and says what is wrong. Private; `conformance` exports the entry points."""
