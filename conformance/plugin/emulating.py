"""Under `--sku-emulate`, the whole run is inside `emulate.gpu`, from before the first conftest.py is imported."""

from collections.abc import Generator
from contextlib import ExitStack

import pytest

from conformance import emulate
from conformance.core.errors import InputError
from conformance.core.launches import NotEmulated, not_emulated_in
from conformance.plugin.naming import registry_of
from conformance.skus import context

# Why no kernel can be emulated in this run, if none can. The built-in GEMMs need only the model, and still run.
CANNOT_EMULATE = pytest.StashKey[str]()


class _SkipsWhatIsNotEmulated:
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        try:
            return (yield)
        except Exception as error:
            if reason := error if isinstance(error, NotEmulated) else not_emulated_in(error):
                pytest.skip(str(reason))
            raise


def start(config: pytest.Config) -> None:
    options, stack = config.known_args_namespace, ExitStack()
    config.add_cleanup(stack.close)
    try:
        registry = registry_of(config, options)
        registry.sku(options.sku_emulate)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    try:
        with context.activated(context.Context(registry)):
            stack.enter_context(emulate.gpu(options.sku_emulate))
    except InputError as error:
        config.stash[CANNOT_EMULATE] = str(error)
    else:
        stack.enter_context(context.activated(context.Context(registry)))
        config.pluginmanager.register(_SkipsWhatIsNotEmulated())
