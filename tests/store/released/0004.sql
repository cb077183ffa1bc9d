-- A database of revision 0004, in SQL that SQLite and PostgreSQL both take. Never change it.
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY);
CREATE TABLE sessions (
    id VARCHAR NOT NULL PRIMARY KEY, details JSON NOT NULL, created_at DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION, finish_reason VARCHAR, finish_detail VARCHAR, owner VARCHAR DEFAULT 'local' NOT NULL
);
CREATE TABLE runs (
    id VARCHAR NOT NULL PRIMARY KEY, session_id VARCHAR NOT NULL REFERENCES sessions (id), base_model VARCHAR NOT NULL,
    spec JSON NOT NULL, user_metadata JSON NOT NULL, created_at DOUBLE PRECISION NOT NULL,
    last_request_at DOUBLE PRECISION
);
CREATE TABLE checkpoints (
    id VARCHAR NOT NULL PRIMARY KEY, run_id VARCHAR NOT NULL REFERENCES runs (id), kind VARCHAR NOT NULL,
    name VARCHAR NOT NULL, size_bytes BIGINT NOT NULL, user_metadata JSON NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION,
    public BOOLEAN DEFAULT false NOT NULL, encrypted BOOLEAN DEFAULT false NOT NULL,
    CONSTRAINT checkpoint_path UNIQUE (run_id, kind, name)
);
CREATE TABLE samplers (
    id VARCHAR NOT NULL PRIMARY KEY, session_id VARCHAR NOT NULL REFERENCES sessions (id), base_model VARCHAR NOT NULL,
    path VARCHAR, created_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX ix_runs_session_id ON runs (session_id);
CREATE INDEX ix_samplers_session_id ON samplers (session_id);
CREATE INDEX ix_sessions_owner ON sessions (owner);
INSERT INTO alembic_version VALUES ('0004');
INSERT INTO sessions VALUES ('s', '{"project_id": "p", "display_name": "caf\u00e9"}', 1.0, 9.0, 'success', NULL, 'ada');
INSERT INTO runs VALUES (
    's:train:0', 's', 'org/base',
    '{"rank": 2, "seed": 5, "train_attn": true, "train_mlp": false, "train_unembed": true, "value_head": false,
      "modules": null, "alpha": 32.0, "use_rslora": false, "target_modules": null}',
    '{"a": "b"}', 2.0, 4.0
);
INSERT INTO checkpoints VALUES ('abc', 's:train:0', 'weights', 'best', 5000000000, '{}', 3.0, NULL, true, false);
INSERT INTO samplers VALUES ('s:sample:0', 's', 'org/base', NULL, 5.0);
