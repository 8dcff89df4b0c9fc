"""Routes that list a server's variants, and build one."""

import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from batchwire.errors import BatchwireError
from batchwire.wire.messages import Built, error_frame
from batchwire.wire.params import same, to_text
from batchwire_server.api.models import Count, VariantBody, printable_params
from batchwire_server.api.routes import MSGPACK_TOO, CatalogDep, wants_msgpack
from batchwire_server.api.streaming import FrameResponse
from batchwire_server.variants.catalog import Catalog

router = APIRouter(prefix="/v1/variants", tags=["variants"])


class Loop(BaseModel):
    """A loop that is about to begin. Under --reload, all ranks of an epoch are given one version of the code."""

    epoch: Count
    rank: Count
    world_size: Count
    session: str = Field(max_length=64)
    number: Count = Field(description="Differs from that of the session's other loops.")
    begins: bool = Field(True, description="False asks what the loop would be given, and binds no other rank.")


class VariantRequest(VariantBody):
    """A request for a variant to be built."""

    name: str = Field(description="A target, or one of its datasets.")
    skip_fixed: bool = Field(False, description="Leaves out the parameters that the server fixes, and refuses none.")
    loop: Loop | None = None
    heartbeat: float = Field(5, ge=0.05, le=3600, description="The most seconds between frames during the build.")


class BuiltVariant(BaseModel):
    """A variant that is ready."""

    params: str = Field(description="As JSON, those that decide its batches.")
    code: str
    shape: Any = Field(description="What the target returned, with names in the place of its loaders.")
    fixed: dict[str, bool] = Field(description="Each parameter that was left out, and whether its value is another.")


class VariantInfo(BaseModel):
    """A variant that is built, or is being built."""

    params: dict[str, Any]
    params_text: str = Field(description="The same as text, for `params` in a URL. It keeps 1.0 apart from 1.")
    code: str
    datasets: list[str] = Field(description="Empty while it is being built.")
    idle_seconds: float


class TargetInfo(BaseModel):
    """A target, what trainers can set of it, and its variants."""

    name: str
    open: list[str] = Field(description="The arguments that trainers can set.")
    required: list[str] = Field(description="Those that they must.")
    defaults: dict[str, Any]
    defaults_text: str
    datasets: list[str] = Field(description="What it gives with no parameters. Empty where it needs some.")
    variants: list[VariantInfo]


@router.get("")
async def list_variants(catalog: CatalogDep) -> list[TargetInfo]:
    """Every target, with the variants that trainers have asked for."""
    found = []
    for name, offer in catalog.base.version.offers.items():
        variants = [
            VariantInfo(
                params=printable_params(load.decisive(load.asked)),
                params_text=load.decisive(load.asked),
                code=load.version.code,
                datasets=[] if load.service is None else list(load.service.datasets()),
                idle_seconds=0 if load.users else time.monotonic() - load.last_used,
            )
            for load in catalog.variants
            if load.target == name and not load.is_rehearsal
        ]
        defaults = {key: value for key, value in offer.defaults.items() if key in offer.open}
        listed = {"open": offer.open, "required": offer.missing(()), "datasets": list(offer.datasets)}
        text = to_text(defaults, limit=None)
        found.append(
            TargetInfo(name=name, **listed, defaults=printable_params(text), defaults_text=text, variants=variants)
        )
    return found


@router.post("", response_model=BuiltVariant, responses=MSGPACK_TOO)
async def build_variant(body: VariantRequest, request: Request, catalog: CatalogDep) -> BuiltVariant | Response:
    """Answers once the variant is built. With `Accept: application/msgpack`: heartbeats, then a `variant` frame."""
    if not wants_msgpack(request):
        return BuiltVariant(**(await _build(catalog, body))._asdict())
    catalog.version(body.code)  # A server that is still loading says so with a status.

    async def frames() -> AsyncGenerator[bytes]:
        try:
            yield (await _build(catalog, body)).pack()
        except BatchwireError as error:
            yield error_frame(error)

    return FrameResponse(frames(), body.heartbeat)


async def _build(catalog: Catalog, body: VariantRequest) -> Built:
    variant = body.variant()
    if (loop := body.loop) is not None:
        variant = catalog.for_loop(body.name, variant, **loop.model_dump())
    version = catalog.version(variant.code)
    offer = version.offers[target := version.target_of(body.name)]
    skipped = [name for name in body.params if body.skip_fixed and offer.is_fixed(name)]
    fixed = {name: name not in offer.fixed or not same(body.params[name], offer.fixed[name]) for name in skipped}
    variant = variant._replace(params=to_text({name: one for name, one in body.params.items() if name not in fixed}))
    async with catalog.using(body.name, variant) as service:
        if body.name != target:
            service.dataset(body.name)
        return Built(*service.variant, service.pool.stock.offers[target].shape, fixed)
