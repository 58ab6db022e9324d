"""The exceptions that a user can act on."""


class I2IError(Exception):
    """Base of every error that this package raises on purpose.

    The message is one line, `cause; remedy`. Both parts are also attributes.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy


class ModelError(I2IError):
    """A model or checkpoint is missing, corrupt or of the wrong kind."""


class PictureError(I2IError):
    """An image cannot be read, translated or written."""


class VideoError(I2IError):
    """A video file cannot be read or written."""


class EngineError(I2IError):
    """An engine cannot run this model on this machine."""


class CameraError(I2IError):
    """A camera or its preview window cannot be used."""


class DataError(I2IError):
    """A dataset is missing, or cannot be evaluated."""


class TrainingError(I2IError):
    """Training cannot start or continue."""


def get_first_line(error: BaseException) -> str:
    """The first line of a library's error message, for quoting in a one-line message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
