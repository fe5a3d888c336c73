"""What keys must know of libraries' objects, whose pickles say too little or too much.

Classes are recognised by name, so no library is imported here.
"""
