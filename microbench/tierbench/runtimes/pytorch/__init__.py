"""PyTorch as a runtime: a user's module or a float model, on the CPU or on a card."""

from tierbench.runtimes.session import Model, Runtime, Session


class PyTorch(Runtime):
    def open(self, model: Model) -> Session:
        if self.options.selector:
            from tierbench.runtimes.pytorch.card import CardSession

            return CardSession(self.options, model)
        if model.spec.module:
            from tierbench.runtimes.pytorch.eager import EagerSession

            return EagerSession(self.options, model.spec, model.seed)
        from tierbench.runtimes.pytorch.cpu import CpuSession

        return CpuSession(self.options, model)


create = PyTorch
