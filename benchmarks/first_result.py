"""A new interpreter that prints its first process result: first_result.py CONTENDER LOOP.

Imports are inside the functions, so that each contender and its workers pay only for their own.
"""

import sys


async def with_towline() -> None:
    import work

    import towline

    work.set_state()
    print(await towline.launch.options(on="process")(work.increment, 41), flush=True)


async def with_executor() -> None:
    import asyncio
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    import work

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        loop = asyncio.get_running_loop()
        print(await loop.run_in_executor(pool, work.increment, 41), flush=True)


if __name__ == "__main__":
    contender, loop_module = sys.argv[1:]
    main = {"towline": with_towline, "ProcessPoolExecutor": with_executor}[contender]
    __import__(loop_module).run(main())
