"""What a recipe's `model` section points at, found without reading any weights."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import require_version
from reeltrain.core.nearest import suggest_setting
from reeltrain.encoders.builtin import CosineBlocks
from reeltrain.encoders.decoder_files import packed_tokenizer
from reeltrain.encoders.registry import BUILT_IN, DCT, TEXT_FILES, VAE_FILES, WORDS, open_autoencoder, open_text_encoder
from reeltrain.encoders.text import MODEL_CLASSES, PretrainedText, TextOptions, as_typed, text_width
from reeltrain.encoders.vae import DiffusersVae, VaeOptions
from reeltrain.families.companions import announce_download, converted, find_companion
from reeltrain.families.config import ModelConfig
from reeltrain.model.precision import DTYPES
from reeltrain.model.weights.location import Convert, Location, locate
from reeltrain.model.weights.reading import Weights

NOTES_FILE = "reeltrain.json"
NOTES_VERSION = 1
_Text = TypeVar("_Text", bound=PretrainedText)


class ModelSource:
    """A built-in size, a pipeline folder, a folder with only a transformer, or a single file of weights."""

    def __init__(self, config: ModelConfig, sizes: Collection[str], conditions: Collection[str] = ()) -> None:
        self.config = config
        self._conditions = conditions
        self.size = config.name if config.name in sizes else None
        self.root = (
            None if self.size else locate(config.name, "model.name", revision=config.revision, variant=config.variant)
        )
        if config.revision and not (self.root and self.root.repo):
            raise ReeltrainError(f"model.revision applies to hub models, and {config.name} is not one. Remove the key.")
        self.index = self.root.config("model_index.json") if self.root else {}
        self.notes = self.root.config(NOTES_FILE) if self.root else {}
        """The contents of reeltrain.json, which is saved beside a trained model."""
        if self.root and self.notes:
            require_version(self.root.path / NOTES_FILE, self.notes.get("version"), NOTES_VERSION)

    @contextmanager
    def blaming_config(self) -> Iterator[None]:
        """Reports an error from a library's constructor as a mistake in `model.config`, if that is set."""
        try:
            yield
        except (AssertionError, TypeError, ValueError, RuntimeError, LookupError, ZeroDivisionError) as error:
            if not self.config.config:
                raise
            raise ReeltrainError(
                f"model.config: the network cannot be built with {self.config.config} ({first_line(error)}). "
                "Give each value in the form that the model's config.json has."
            ) from error

    def is_asked_for(self, condition: str) -> bool:
        """Whether the recipe turns this conditioning on."""
        return condition in self._conditions

    def learns(self, condition: str) -> bool:
        """Whether the network is made for this conditioning: now, from scratch, or by the run that it came from."""
        if self.size or self.config.from_scratch:
            return condition in self._conditions
        return self.notes.get("defaults", {}).get("conditioning", {}).get(condition) is not None

    def transformer(self, folder: str = "transformer") -> Location | None:
        """Returns the weights' location, or None for a built-in size without `model.transformer`."""
        if self.config.transformer:
            return _descend(locate(self.config.transformer, "model.transformer"), folder)
        return self.root and _descend(self.root, folder)

    def transformer_config(self, folder: str = "transformer") -> dict[str, Any]:
        """The config that comes with the weights, or else the pipeline's; empty if there is none."""
        places = [self.transformer(folder), self.root and _descend(self.root, folder)]
        if self.config.partial:  # model.name decides the architecture
            del places[0]
        return next((config for place in places if place and (config := place.config())), {})

    @cached_property
    def single_file(self) -> Weights | None:
        """The weights, if they are one file with no config. Their names and shapes then give the architecture."""
        location = self.transformer()
        return location.weights() if location and location.is_file else None

    def network_config(self, base: Mapping[str, Any], constructor: Callable[..., Any]) -> dict[str, Any]:
        """The arguments of `constructor`: its defaults, then `base`, then `model.config`."""
        parameters = inspect.signature(constructor).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not inspect.Parameter.empty}
        for key in self.config.config:
            if key not in parameters:
                raise ReeltrainError(
                    f"model.config.{key} is not a setting of this network.{suggest_setting(key, parameters)} "
                    f"It has: {', '.join(defaults)}."
                )
        return defaults | {key: value for key, value in base.items() if key in parameters} | self.config.config

    def component(
        self,
        role: str,
        default: str,
        converters: Sequence[Convert] = (),
        fits: Callable[[dict[str, Any]], bool] | None = None,
    ) -> Location | None:
        """Returns the recipe's `model.<role>`, else the pipeline's folder, else `default`. None for a built-in encoder.

        `converters` read the component from a single file. If the model is one too, a new run first looks in ComfyUI's
        folders around it for a file whose config `fits`, and records that in the recipe.
        """
        name = getattr(self.config, role, None)
        if name is None and self.root and self.root.has(role):
            return self.root.child(role)
        if name is None and self.root and self.root.is_file and not self.root.repo:
            if (
                fits
                and role not in self.config.model_fields_set
                and (found := find_companion(self.root, role, converters, fits))
            ):
                setattr(self.config, role, str(found.path))
                return found
            if default not in BUILT_IN:
                announce_download(role, self.root, default)
        name = name or default
        return (
            None
            if name in BUILT_IN
            else self.as_component(_descend(locate(name, f"model.{role}"), role), role, converters)
        )

    def as_component(self, location: Location, role: str, converters: Sequence[Convert]) -> Location:
        """Returns a single file in the form of a folder, and a folder as it is."""
        if not (location.is_file and converters):
            return location
        if found := converted(location, converters):
            return found
        raise ReeltrainError(
            f"model.{role}: {location} holds no {role.replace('_', ' ')} that loads from a single file. Name the file "
            f"that ComfyUI uses with {self.config.name}, or a folder in diffusers' layout."
        )

    def tokenizer(self, encoder: Location | None, default: str | None = None) -> Location | None:
        if self.config.tokenizer:
            return _descend(locate(self.config.tokenizer, "model.tokenizer"), "tokenizer")
        if encoder is None or encoder.has_tokenizer:
            return encoder
        if encoder.is_file and (packed := packed_tokenizer(encoder)):
            return packed
        beside = Location(encoder.path.parent / "tokenizer")
        if beside.path.is_dir():
            return beside
        return (
            self.component("tokenizer", default or "")
            if default or (self.root and self.root.has("tokenizer"))
            else encoder
        )

    def autoencoder(
        self,
        default: str,
        own: type[DiffusersVae] | None = None,
        suits: Callable[[dict[str, Any]], bool] = bool,
        **sizes: Any,
    ) -> Autoencoder:
        """`own` is the model's kind of VAE. One whose config `suits` and has `sizes` is found unasked."""
        if (self.config.vae or default) == DCT:
            return CosineBlocks()
        is_own = has_settings(_class_name=own.class_name, **sizes) if own else None
        fits = is_own and (lambda config: is_own(config) and suits(config))
        converters = [own.from_file, *VAE_FILES] if own else VAE_FILES
        return open_autoencoder(self.component("vae", default, converters, fits), self.vae_options, own)

    @property
    def vae_options(self) -> VaeOptions:
        model = self.config
        return VaeOptions(DTYPES[model.vae_precision], model.vae_frames_per_pass, model.vae_tile_overlap)

    def text_options(self, length: int, prepare: Callable[[str], str] = as_typed) -> TextOptions:
        length = self.config.text_length or self.notes.get("text_length") or length
        precision = self.config.text_encoder_precision
        return TextOptions(length, DTYPES.get(precision), prepare, int8=precision == "int8")

    def text_encoder(self, default: str, options: TextOptions, default_tokenizer: str | None = None) -> TextEncoder:
        location = self.component("text_encoder", default, TEXT_FILES)
        return open_text_encoder(location, self.tokenizer(location, default_tokenizer), options)

    def open_text(
        self, kind: type[_Text], location: Location, options: TextOptions, *more: Any, default: str | None = None
    ) -> _Text:
        """`default` is the hub model whose tokenizer goes with a single file."""
        tokenizer = self.tokenizer(location, default if location.is_file else None)
        return kind(location, tokenizer or location, location.config(), options, *more)

    def open_second_text(
        self, kind: type[_Text], location: Location, options: TextOptions, *, default: str = WORDS
    ) -> _Text:
        """Makes `text_encoder_2`. Its tokenizer is the recipe's, else the one beside it, else the pipeline's."""
        beside = Location(location.path.with_name(location.path.name.replace("text_encoder", "tokenizer")))
        own = [place for place in (location, beside) if place.has_tokenizer]
        default = default if location.is_file else WORDS
        tokenizer = own[0] if own and not self.config.tokenizer_2 else self.component("tokenizer_2", default)
        if tokenizer is None:
            raise ReeltrainError(f"{location} comes with no tokenizer. Name one with model.tokenizer_2.")
        return kind(location, tokenizer, location.config(), options)

    def pair_member(
        self, role: str, default: str = WORDS, model_types: Collection[str] = MODEL_CLASSES, width: int | None = None
    ) -> Location:
        """Returns the folder of one of a model's two text encoders, which must hold one of `model_types`.

        Among ComfyUI's files, only a model of this `width` is taken unasked.
        """
        location = self.component(
            role, default, TEXT_FILES, lambda own: own["model_type"] in model_types and width in (None, text_width(own))
        )
        if location is None or location.config().get("model_type") not in model_types:
            raise ReeltrainError(
                f"model.{role}: {self.config.name} takes two text encoders, and this one is missing or of "
                f"another kind. Name a model of one of these types: {', '.join(model_types)}."
            )
        return location


def _descend(location: Location, folder: str) -> Location:
    """Returns the component's subfolder, if `location` is a whole pipeline."""
    return location.child(folder) if location.has(folder) else location


def has_settings(**wanted: Any) -> Callable[[dict[str, Any]], bool]:
    """Returns a test of whether a config has these values."""
    return lambda config: all(config.get(key) == value for key, value in wanted.items())
