"""The options of flat token files."""

from typing import Literal

from pydantic import Field

from batchwire_server.sources.options import PackOptions


class TokenOptions(PackOptions):
    """The options by which files of token ids become rows."""

    format: Literal["tokens"] | None = None
    tokenizer: str | None = None
    end_token: str | None = None
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = Field(
        None, description="The type of each id in a file of --format tokens. Default: what its header says."
    )
