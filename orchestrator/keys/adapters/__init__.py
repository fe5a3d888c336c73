"""What keys must know of libraries' objects, whose pickles leave out options or include caches.

Classes are recognised by name, so no library is imported here.
"""
