"""Ray's YAML file of applications.

fields     a value of the file, which knows its place and can refuse itself
plans      what a file asks for, checked as far as can be without the user's code
loading    imports an application, and describes one for `serve build`
applying   makes a cluster serve a plan
"""
