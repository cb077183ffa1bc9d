"""The files of checkpoints: their format, where they are kept, and how users import them.

    the format           `files.py`, `chat_files.py`, `pointer.py` and `copying.py`
    a server's storage   `storage.py`, `bucket.py`, `cloud_client.py` and `reader.py`
    a user's folder      `user_folder.py`, `peft_import.py` and `base_model_check.py`

An error that begins with "it" is about the checkpoint, whose name the caller puts before it.
"""
