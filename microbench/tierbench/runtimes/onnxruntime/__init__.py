"""Runs a whole network in ONNX Runtime, with all optimisations, on any execution provider."""

from tierbench.runtimes.session import Model, Runtime, Session


class OnnxRuntime(Runtime):
    def open(self, model: Model) -> Session:
        if self.options.selector:
            from tierbench.runtimes.onnxruntime.card import CardSession

            return CardSession(self.options, model)
        from tierbench.runtimes.onnxruntime.session import OnnxRuntimeSession

        return OnnxRuntimeSession(self.options, model)


create = OnnxRuntime
