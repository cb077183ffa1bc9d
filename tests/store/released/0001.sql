-- A database of revision 0001, in SQL that SQLite and PostgreSQL both take. Never change it.
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY);
CREATE TABLE sessions (
    id VARCHAR NOT NULL PRIMARY KEY, details JSON NOT NULL, created_at DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION
);
CREATE TABLE runs (
    id VARCHAR NOT NULL PRIMARY KEY, session_id VARCHAR NOT NULL REFERENCES sessions (id), base_model VARCHAR NOT NULL,
    spec JSON NOT NULL, user_metadata JSON NOT NULL, created_at DOUBLE PRECISION NOT NULL
);
CREATE TABLE checkpoints (
    id VARCHAR NOT NULL PRIMARY KEY, run_id VARCHAR NOT NULL REFERENCES runs (id), kind VARCHAR NOT NULL,
    name VARCHAR NOT NULL, size_bytes BIGINT NOT NULL, user_metadata JSON NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION,
    CONSTRAINT checkpoint_path UNIQUE (run_id, kind, name)
);
INSERT INTO alembic_version VALUES ('0001');
INSERT INTO sessions VALUES ('s', '{"project_id": "p", "display_name": "caf\u00e9"}', 1.0, 9.0);
INSERT INTO runs VALUES (
    's:train:0', 's', 'org/base', '{"rank": 2, "seed": 5, "train_attn": true, "train_mlp": false, "train_unembed": true}',
    '{"a": "b"}', 2.0
);
INSERT INTO checkpoints VALUES ('abc', 's:train:0', 'weights', 'best', 5000000000, '{}', 3.0, NULL);
