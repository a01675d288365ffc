"""The input cache: a directory in which many transfer processes keep large inputs.

    team-NAME/                   one team's part, which is all that its Pods mount
        lock                     held while a fill is admitted or anything is evicted
        fills/KEY.GENERATION/    a download in progress; it is renamed into entries/
        entries/KEY/data         the bytes, which never change
        entries/KEY/record       what they are; locked while read, and touched at each use
        tasks/HASH/files/        hard links to the entries that one task's executors mount

Processes share nothing but these files and their locks, and a lock ends with its process.
"""
