//! Running Python code from Rust, on threads that may outlive the interpreter.
//!
//! Before 3.14, an exiting interpreter ends each other thread where it next wants the GIL, by
//! unwinding its stack. Passing through Rust's frames that aborts the process, so here such a
//! thread sleeps instead, as later Pythons make it do.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::mem::{ManuallyDrop, forget, transmute};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

type Object = *mut PyObject;

fn sleep() -> ! {
    loop {
        std::thread::park();
    }
}

struct SleepIfUnwound;

impl Drop for SleepIfUnwound {
    fn drop(&mut self) {
        sleep()
    }
}

fn guarded<T>(action: impl FnOnce() -> T) -> T {
    let guard = SleepIfUnwound;
    let result = action();
    forget(guard);
    result
}

pub(super) fn attach<T>(action: impl for<'py> FnOnce(Python<'py>) -> T) -> T {
    Python::try_attach(action).unwrap_or_else(|| sleep())
}

pub(super) fn call<'py>(
    function: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Declared = unsafe extern "C" fn(Object, Object) -> Object;
    type Unwinding = unsafe extern "C-unwind" fn(Object, Object) -> Object;
    let args = args.into_pyobject(function.py()).map_err(Into::into)?;
    // SAFETY: it is the same function, said to unwind, as it can. Both arguments are live, the
    // interpreter is attached, and the result is a new reference or null.
    unsafe {
        let call = transmute::<Declared, Unwinding>(black_box(ffi::PyObject_CallObject));
        let result = guarded(|| call(function.as_ptr(), args.as_ptr()));
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// An object whose finalizer may be Python code, which runs as soon as this is dropped.
pub(super) struct Held(ManuallyDrop<Py<PyAny>>);

impl Held {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.unbind()))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.bind(py)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        type Declared = unsafe extern "C" fn(Object);
        type Unwinding = unsafe extern "C-unwind" fn(Object);
        // SAFETY: as in `call`. The reference that it gives up is this value's own.
        attach(|_| unsafe {
            let release = transmute::<Declared, Unwinding>(black_box(ffi::Py_DecRef));
            guarded(|| release(self.0.as_ptr()));
        })
    }
}
