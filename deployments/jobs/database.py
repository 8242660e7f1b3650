"""Opens the jobs' database and brings its schema up to date."""

import fcntl
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from deployments.settings.base import expand_home
from models.errors import SetupError

THREADS = 4
_MIGRATION_LOCK = 0x7265656C  # any number that all replicas agree on


def open_database(url: str | None, data_dir: str) -> sa.Engine:
    try:
        address = sa.make_url(url) if url else sa.URL.create("sqlite", database=f"{data_dir}/jobs.sqlite")
    except (sa.exc.ArgumentError, ValueError):
        raise SetupError("database must be a URL such as postgresql://USER@HOST/NAME") from None
    try:
        match address.get_backend_name():
            case "sqlite":
                return _sqlite(address)
            case "postgresql" | "postgres":
                return _postgres(address)
        raise SetupError(f"database: {address.drivername} is not supported; valid: sqlite, postgresql")
    except ImportError as error:
        raise SetupError(f"database: {error}; run pip install '.[postgres]' in the project") from None
    except CommandError as error:
        raise SetupError(f"database: a newer reelserve has changed {address}; upgrade ({error})") from None
    except (sa.exc.SQLAlchemyError, OSError) as error:
        reason = " ".join(str(getattr(error, "orig", error)).split())
        raise SetupError(f"database: cannot open {address.set(query={})}: {reason}") from None


def insert_into(table: sa.TableClause, connection: sa.Connection) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can take ON CONFLICT."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _sqlite(address: sa.URL) -> sa.Engine:
    if address.database in (None, "", ":memory:"):
        raise SetupError("database: jobs in memory would be lost; name a file, as in sqlite:////PATH")
    path = Path(expand_home(str(address.database)))
    path.parent.mkdir(parents=True, exist_ok=True)
    # A cached statement would keep its last values in memory, and one of them may be a picture of 64 MiB.
    options = {"timeout": 30, "cached_statements": 0}
    engine = sa.create_engine(address.set(database=str(path)), connect_args=options, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def commit_to_disk(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = FULL")

    # Changing the journal mode fails at once if the database is busy, so replicas take a lock first.
    with path.with_name(f"{path.name}.lock").open("w") as lock, engine.begin() as connection:
        fcntl.flock(lock, fcntl.LOCK_EX)
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver would commit each schema change alone
        _migrate(connection)
    return engine


def _postgres(address: sa.URL) -> sa.Engine:
    if "+" not in address.drivername:
        address = address.set(drivername="postgresql+psycopg")
    timeouts = {"connect_timeout": "10", "tcp_user_timeout": "20000"}
    engine = sa.create_engine(
        address.set(query={**timeouts, **address.query}), pool_pre_ping=True, hide_parameters=True
    )
    with engine.begin() as connection:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        _migrate(connection)
    return engine


def _migrate(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")
