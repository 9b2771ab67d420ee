"""Lists the prepared data in the cache, or removes it: python cache.py [clear=true]"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("cache")
