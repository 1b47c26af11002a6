"""The database's schema. Its version is the number of migrations applied; a released one is never edited."""

# Fills the version 2 columns of version 1 rows, whether migrated or salvaged from a damaged file.
VERSION_1_BACKFILL = (
    "INSERT OR REPLACE INTO meta SELECT 'upgrade_pending', '1' FROM visits WHERE patient_key = '' LIMIT 1",
    """UPDATE visits SET patient_key = make_patient_key(patient), opened_on = day,
       history = json_object('v1', revision) WHERE patient_key = ''""",
    """UPDATE photos SET history = json_object('v1', revision), eye_confirmed = confirmed OR (
           question IS NULL AND status = 'graded' AND json_extract(result, '$.anatomy_eye') IS NULL
       ) WHERE history = '{}'""",
)


def _make_counter_sql(name: str, table: str, condition: str) -> str:
    """Return SQL that keeps the row `name` of `totals` equal to the number of rows that meet `condition`.

    `{row}` in `condition` stands for the row. Migration 3 uses this, so its output must not change.
    """
    old, new = (f"({condition.format(row=row)})" for row in ("old", "new"))
    return f"""
    INSERT INTO totals SELECT '{name}', count(*) FROM {table} WHERE {condition.format(row=table)};
    CREATE TRIGGER count_{name}_on_insert AFTER INSERT ON {table} WHEN {new}
    BEGIN UPDATE totals SET row_count = row_count + 1 WHERE name = '{name}'; END;
    CREATE TRIGGER count_{name}_on_delete AFTER DELETE ON {table} WHEN {old}
    BEGIN UPDATE totals SET row_count = row_count - 1 WHERE name = '{name}'; END;
    CREATE TRIGGER count_{name}_on_update AFTER UPDATE ON {table} WHEN {new} != {old}
    BEGIN UPDATE totals SET row_count = row_count + {new} - {old} WHERE name = '{name}'; END;"""


MIGRATIONS = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    INSERT INTO meta VALUES ('device', lower(hex(randomblob(8))));

    CREATE TABLE visits (
        id INTEGER PRIMARY KEY,
        uid TEXT NOT NULL UNIQUE,
        patient TEXT NOT NULL,
        moment TEXT NOT NULL,                 -- JSON: when it was opened
        day TEXT NOT NULL,
        taken_on TEXT,                        -- the camera's own date, where it gives one
        state TEXT NOT NULL,                  -- JSON: the outcome and each eye, derived from the photos
        due_on TEXT,
        photos INTEGER NOT NULL DEFAULT 0,
        revision INTEGER NOT NULL DEFAULT 0,  -- counts changes
        exported INTEGER NOT NULL DEFAULT 0   -- the revision that last left the device
    );
    CREATE INDEX visits_by_patient ON visits (patient COLLATE NOCASE);
    CREATE INDEX visits_by_day ON visits (day);
    CREATE INDEX visits_unexported ON visits (id) WHERE revision > exported;

    CREATE TABLE photos (
        id INTEGER PRIMARY KEY AUTOINCREMENT, -- the order of arrival, whatever the clock says
        uid TEXT NOT NULL UNIQUE,
        picture TEXT NOT NULL,                -- a hash of the picture, the same under any name or DICOM tags
        instance TEXT,                        -- DICOM's SOP Instance UID
        day TEXT NOT NULL,
        backlog INTEGER NOT NULL,
        status TEXT NOT NULL DEFAULT 'pending',
        question TEXT,                        -- what the page must ask, derived from the rest
        finding TEXT NOT NULL DEFAULT '{"unsettled":true}',  -- JSON: what it counts for, derived too
        visit_id INTEGER REFERENCES visits,
        eye TEXT,                             -- as the camera or the operator states it
        confirmed INTEGER NOT NULL DEFAULT 0, -- the operator has settled patient and eye
        duplicate_of INTEGER,
        deaths INTEGER NOT NULL DEFAULT 0,    -- of the worker, while it graded this photo
        gate_ms REAL,                         -- from the complete file to the gate's answer
        latency_ms REAL,                      -- and to the result
        overrun INTEGER NOT NULL DEFAULT 0,
        revision INTEGER NOT NULL DEFAULT 1,
        exported INTEGER NOT NULL DEFAULT 0,
        arrival TEXT NOT NULL,                -- JSON: how it came, which never changes
        review TEXT,                          -- JSON: a clinician's grade
        result TEXT                           -- JSON: the model's
    );
    CREATE INDEX photos_by_picture ON photos (picture);
    CREATE INDEX photos_by_instance ON photos (instance) WHERE instance IS NOT NULL;
    CREATE INDEX photos_by_visit ON photos (visit_id, finding);
    CREATE INDEX photos_by_day ON photos (day, status, overrun, latency_ms);
    CREATE INDEX photos_pending ON photos (backlog, id DESC) WHERE status = 'pending';
    CREATE INDEX photos_questioned ON photos (id) WHERE question IS NOT NULL;
    CREATE INDEX photos_unexported ON photos (visit_id) WHERE revision > exported;

    CREATE TABLE inbox (path BLOB PRIMARY KEY, signature TEXT NOT NULL, photo_id INTEGER);

    CREATE TABLE audit (
        id INTEGER PRIMARY KEY,
        at REAL NOT NULL,
        action TEXT NOT NULL,
        who TEXT NOT NULL,
        photo_id INTEGER,
        before TEXT NOT NULL,
        after TEXT NOT NULL
    );
    CREATE INDEX audit_by_photo ON audit (photo_id);
    """,
    # Version 2. `upgrade.py` completes it when the daemon starts.
    f"""
    ALTER TABLE visits ADD patient_key TEXT NOT NULL DEFAULT '';  -- `patient`, case-folded
    ALTER TABLE visits ADD opened_on TEXT NOT NULL DEFAULT '';    -- differs from `day` if backdated
    ALTER TABLE visits ADD backdated INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE visits ADD closed INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE visits ADD history TEXT NOT NULL DEFAULT '{{}}';  -- JSON: a version vector
    DROP INDEX visits_by_patient;
    CREATE INDEX visits_by_patient ON visits (patient_key, day DESC);
    CREATE INDEX visits_by_opening ON visits (opened_on);
    CREATE INDEX visits_by_boot ON visits (json_extract(moment, '$.boot_id'));
    CREATE INDEX visits_incomplete ON visits (day) WHERE json_extract(state, '$.outcome') = 'incomplete' AND photos > 0;

    ALTER TABLE photos ADD requested_eye TEXT;
    ALTER TABLE photos ADD backdated_to TEXT;
    ALTER TABLE photos ADD doubts TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE photos ADD eye_confirmed INTEGER NOT NULL DEFAULT 0;  -- `confirmed` now covers only the patient
    ALTER TABLE photos ADD date_confirmed INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE photos ADD history TEXT NOT NULL DEFAULT '{{}}';
    CREATE INDEX photos_by_original ON photos (duplicate_of) WHERE duplicate_of IS NOT NULL;
    CREATE INDEX photos_by_boot ON photos (json_extract(arrival, '$.moment.boot_id'));

    ALTER TABLE audit ADD visit_id INTEGER;
    ALTER TABLE audit ADD boot_id TEXT;
    ALTER TABLE audit ADD tick REAL;
    CREATE INDEX audit_by_visit ON audit (visit_id) WHERE visit_id IS NOT NULL;
    CREATE INDEX audit_by_boot ON audit (boot_id);

    {";".join(VERSION_1_BACKFILL)};
    """,
    # Version 3: counters, so that the status takes constant time.
    "CREATE TABLE totals (name TEXT PRIMARY KEY, row_count INTEGER NOT NULL);"
    + _make_counter_sql("photos", "photos", "1")
    + _make_counter_sql("pending", "photos", "{row}.status = 'pending'")
    + _make_counter_sql("unexported_photos", "photos", "{row}.revision > {row}.exported")
    + _make_counter_sql(
        "unexported_visits", "visits", "{row}.revision > {row}.exported AND ({row}.photos > 0 OR {row}.exported > 0)"
    ),
)
