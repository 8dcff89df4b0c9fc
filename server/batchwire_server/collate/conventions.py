"""The conventions of field names and values that batchwire shares with torch and transformers."""

IGNORED_LABEL = -100  # Left out of the loss.

# Fields that describe the tokens, by the end of their names, and the value that pads each.
COMPANIONS = {
    "labels": IGNORED_LABEL,
    "special_tokens_mask": 1,
    "mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "offset_mapping": 0,
}
COMPANION_ENDINGS = tuple(COMPANIONS)

# What people call things. The first three choose what is served, so a new name in them can change a batch.
TEXT_COLUMNS = (
    "text",
    "sentence",
    "content",
    "body",
    "review",
    "document",
    "input_ids",
    "tokens",
    "token_ids",
    "words",
)
LABEL_COLUMNS = ("label", "labels", "target", "class", "category", "ner_tags", "tags")
HUGGING_FACE_LABEL_COLUMNS = ("labels", "label", "ner_tags")  # The first that is there wins.
PREVIEWED_TOKENS = ("input_ids", "tokens", "token_ids")
PREVIEWED_LABELS = ("label", "labels", "target", "targets", "class", "y")


def is_token_ids(field: object) -> bool:
    return str(field).endswith("input_ids")


def companion(field: str, name: str) -> str:
    """The name of a field that describes these token ids: `a_attention_mask` goes with `a_input_ids`."""
    return field.removesuffix("input_ids") + name
