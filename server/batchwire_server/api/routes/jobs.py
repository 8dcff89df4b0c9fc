"""Routes on training jobs: what trainers report, and what people read."""

import time
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from batchwire_server.api.job_models import LISTED_JOBS, JobError, JobInfo, JobList, JobSkip, JobSkips
from batchwire_server.api.routes import CatalogDep
from batchwire_server.sessions.jobs.reports import LoaderReport

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


class Reports(BaseModel):
    """The reports of one process."""

    loaders: list[LoaderReport] = Field(max_length=256)


class Receipt(BaseModel):
    """The answer to a report."""

    seconds: float = Field(description="When to report again.")


@router.post("")
async def report(body: Reports, catalog: CatalogDep) -> Receipt:
    """Takes a trainer's account of its loaders. Sending one twice does no harm."""
    catalog.commons.board.take(body.loaders)
    return Receipt(seconds=catalog.commons.board.report_seconds)


@router.get("")
async def list_jobs(catalog: CatalogDep, limit: Annotated[int, Query(ge=0, le=500)] = LISTED_JOBS) -> JobList:
    """Jobs that are running or have ended lately, without their single ranks."""
    return JobList.of(list(catalog.commons.board.jobs.values()), time.monotonic(), limit)


@router.get("/{id}")
async def get_job(id: str, catalog: CatalogDep) -> JobInfo:
    """One job, with every rank of every loader."""
    return JobInfo.of(catalog.commons.board.job(id), time.monotonic())


@router.get("/{id}/errors")
async def get_errors(id: str, catalog: CatalogDep) -> list[JobError]:
    """A job's first and latest errors, in order."""
    return list(map(JobError.of, catalog.commons.board.job(id).problems.errors.values()))


@router.get("/{id}/skips")
async def get_skips(id: str, catalog: CatalogDep) -> JobSkips:
    """The bad samples that were left out of a job's batches."""
    job = catalog.commons.board.job(id)
    for rank in job.ranks.values():
        rank.refresh()
    skips = list(map(JobSkip.of, job.problems.skips.values()))
    return JobSkips(skips=skips, unlisted=max(0, job.skipped - sum(skip.count for skip in skips)))
