"""`GET /v1/usage`: what the caller's tenant has used."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Request

from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.answers.usage import DayUsage, Usage
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.openapi import errors
from deployments.jobs.table import JobTable
from deployments.settings.validation import otherwise
from deployments.tenants.usage import UsageMeter
from deployments.tenants.usage_table import read_usage
from models.errors import Refused

_Day = Annotated[date, otherwise("send a day as YYYY-MM-DD")]


def router(meter: UsageMeter, table: JobTable) -> APIRouter:
    routes = APIRouter(lifespan=meter.running, responses=errors(OpenAiError))

    @routes.get("/v1/usage")
    async def get_usage(request: Request, since: _Day = date.min, until: _Day = date.max) -> Usage:
        """Requests and stage seconds, by day and model, oldest first. `since` and `until` are included."""
        if since > until:
            raise Refused(f"since is {since}, which is after until, {until}", "since")
        tenant = caller_of(request).tenant
        await meter.flush()
        rows = await table.transact(lambda connection: read_usage(connection, tenant.owners, since, until))
        days: dict[tuple[str, str], DayUsage] = {}
        for day, model, unit, name, amount in rows:
            entry = days.setdefault((day, model), DayUsage(day=day, model=model))
            if unit == "requests":
                entry.requests += int(amount)
                entry.requests_by_kind[name] = int(amount)
            else:
                entry.stage_seconds[name] = round(amount, 6)
        return Usage(object="list", tenant=tenant.name, data=list(days.values()))

    return routes
