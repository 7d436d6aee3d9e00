"""What the settings of both kinds of run are built from."""

from typing import Annotated, Any, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from rltrain.config import secrets

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Texts = Annotated[list[Text], BeforeValidator(as_list)]
"""A list, or its one item."""


class Section(BaseModel):
    """A group of settings, such as `rollout`. It refuses unknown keys, and knows which values its user chose."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def fill(self, name: str, value: Any) -> None:
        """Sets a value that the user did not choose, so it stays out of `model_fields_set`."""
        vars(self)[name] = value
        self.model_fields_set.discard(name)

    @field_serializer(*secrets.ARGUMENTS, check_fields=False)
    def _without_secrets(self, arguments: dict[str, Any]) -> Any:
        return secrets.hidden(arguments)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        never_null = {
            field.alias or name
            for name, field in cls.model_fields.items()
            if type(None) not in get_args(field.annotation)
        }
        return {key: value for key, value in given.items() if value is not None or key not in never_null}

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("Input should not be true or false")
        return value
