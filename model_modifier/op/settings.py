"""The part of a description that is the user's to choose."""

from dataclasses import asdict, dataclass, replace

from model_modifier.errors import RefusalError
from model_modifier.op.node import Description

_LARGEST_NUMBER = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """None leaves a setting as it is."""

    quantization: bool | None = None
    bfloat16: bool | None = None
    skip_padding: bool | None = None
    max_seq_len: int | None = None
    """Longer input is refused; 0 means no limit."""
    float_layers: tuple[int, ...] | None = None
    """The layers of each op, counted from 0, that `quantization` leaves in float."""

    def __post_init__(self) -> None:
        if self.max_seq_len is not None and not 0 <= self.max_seq_len <= _LARGEST_NUMBER:
            raise RefusalError(f"The longest sequence cannot be {self.max_seq_len}. Give a length, or 0 for no limit.")
        if any(not 0 <= layer <= _LARGEST_NUMBER for layer in self.float_layers or ()):
            raise RefusalError(f"The float layers cannot be {self.float_layers}. Count the layers from 0.")

    @classmethod
    def of(cls, description: Description) -> "Settings":
        stored = description.get("settings", {})
        return cls(**stored | {"float_layers": tuple(stored.get("float_layers", ()))}).over(DEFAULTS)

    def over(self, base: "Settings") -> "Settings":
        """These settings, with those of `base` where these name none."""
        return replace(base, **{name: value for name, value in asdict(self).items() if value is not None})

    def applied_to(self, description: Description) -> Description:
        wanted = self.over(Settings.of(description))
        if wanted == Settings.of(description):
            return description
        return description | {"settings": asdict(wanted) | {"float_layers": list(wanted.float_layers or ())}}


DEFAULTS = Settings(quantization=False, bfloat16=False, skip_padding=False, max_seq_len=0, float_layers=())
