"""The column of a shard's rows that holds their images."""

from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.images.labelled import columns
from batchwire_server.sources.images.labelled.columns import bare, names_inputs, with_image_bytes
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.shards.webdataset import IMAGE, TarTable
from batchwire_server.sources.tables.table import Table, listed


def image_column(table: Table, sample: list[list[Any]], options: ShardOptions) -> str | None:
    """The column of images, if they are to be served."""
    is_tar = isinstance(table, TarTable)
    flag = "Fine-tuning" if options.tuning_columns else options.own_labels_flag
    if not options.asks_for_images and (flag or (names_inputs(options) and not is_tar)):
        return None
    if flag:
        raise SettingsError(f"{flag} serves tokens alone, so it takes no option for images.")
    found = [name for name in table.columns if name == IMAGE] if is_tar else with_image_bytes(table, sample)
    if options.image_column is not None and found:
        named = columns.image_column(table, sample, options.image_column)
        if named not in found:
            raise SettingsError(f"{table.path} has no image bytes in {named!r}. Its images are in {listed(found)}.")
        return named
    if len(found := [name for name in found if bare(name) == IMAGE] or found) > 1:
        raise SettingsError(
            f"{table.path} has images in {listed(found)}. Choose one, as in --image-column {found[0]!r}."
        )
    if not found and options.asks_for_images:
        raise SettingsError(
            f"The options for images need a column of image bytes, and {table.path} has none among "
            f"{listed(table.columns)}. For images that are given by their paths, leave out --stream."
        )
    return next(iter(found), None)
