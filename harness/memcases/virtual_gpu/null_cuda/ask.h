/* The one way from these C libraries into Python, where a function of that name answers. See library.py. */
#pragma once

/* Part of CPython's stable ABI. */
#define FROM_PYTHON extern __attribute__((weak))
FROM_PYTHON int Py_IsInitialized(void), PyGILState_Ensure(void);
FROM_PYTHON void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **), PyErr_Restore(void *, void *, void *);

long (*memcases_answer)(const char *question, long, long, long, long);

/* A destructor may ask while an exception is on its way, or once Python has gone. */
static long ask(const char *question, long a, long b, long c, long d) {
  if (!memcases_answer || !Py_IsInitialized()) return 0;
  void *error[3];
  int before = PyGILState_Ensure();
  PyErr_Fetch(&error[0], &error[1], &error[2]);
  long answer = memcases_answer(question, a, b, c, d);
  PyErr_Restore(error[0], error[1], error[2]);
  PyGILState_Release(before);
  return answer;
}
