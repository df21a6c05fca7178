"""The one exception for failures of the driver or the GPU."""


class DriverError(RuntimeError):
    """A CUDA driver call failed, or there is no driver or GPU to make it on.

    `call` names the call. `code` is its CUresult, or negative for a failure that fp8mm detected itself.
    """

    def __init__(self, message: str, call: str, code: int) -> None:
        # Pickling rebuilds an exception from the arguments given here.
        super().__init__(message, call, code)
        self.call = call
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])
