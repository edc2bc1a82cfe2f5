"""The pytest plugin's work. Its hooks are in `fp8_conformance_plugin`, which `-p conformance.plugin` loads too."""

pytest_plugins = ["fp8_conformance_plugin"]
