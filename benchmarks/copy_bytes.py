"""The floor under quantizing: `SOURCE FOLDER THREADS BYTES` reads a file or URL, and writes BYTES.

It reads every byte once, by ranges, and writes the first part of each block. It computes nothing,
and imports next to nothing.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

BLOCK_BYTES, FILES = 2**20, 16


def opened(source, start, stop):
    """Returns a reader of the range, and the whole source's size."""
    if "://" not in source:
        file = open(source, "rb", buffering=0)  # noqa: SIM115, PTH123
        file.seek(start)
        return file, os.fstat(file.fileno()).st_size
    from urllib.request import Request, urlopen

    answer = urlopen(Request(source, headers={"Range": f"bytes={start}-{stop - 1}"}))
    return answer, int(answer.headers["Content-Range"].rpartition("/")[2])


def main(source, folder, threads, written):
    first, size = opened(source, 0, 1)
    first.close()
    os.mkdir(folder)  # noqa: PTH102

    def copy(number):
        start, stop = size * number // FILES, size * (number + 1) // FILES
        block, path = memoryview(bytearray(BLOCK_BYTES)), f"{folder}/{number}.safetensors"
        with opened(source, start, stop)[0] as reader, open(path, "wb") as output:  # noqa: PTH123
            owed = 0
            while start < stop:
                count = reader.readinto(block[: stop - start]) or sys.exit("The source ended.")
                owed += (start + count) * int(written) // size - start * int(written) // size
                start += count
                # Whole blocks at aligned offsets are what the page cache takes fastest.
                while owed >= BLOCK_BYTES:
                    owed -= output.write(block)
            output.write(block[:owed])

    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(copy, range(FILES)))


if __name__ == "__main__":
    main(*sys.argv[1:])
