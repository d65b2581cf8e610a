//! The libraries' errors as the exceptions of `hotseat.errors`.

use std::error::Error;

use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(hotseat.errors, ConformanceError);
import_exception!(hotseat.errors, ExpiredError);
import_exception!(hotseat.errors, OptionError);
import_exception!(hotseat.errors, PolicyError);
import_exception!(hotseat.errors, Refused);
import_exception!(hotseat.errors, TraceError);

/// A library's result, whose error becomes the exception of its kind.
pub(crate) trait ToPython<T> {
    fn to_python(self) -> PyResult<T>;
}

impl<T> ToPython<T> for Result<T, hotseat_cache_policies::Error> {
    fn to_python(self) -> PyResult<T> {
        use hotseat_cache_policies::Error as Cause;
        self.map_err(|error| match error {
            Cause::Io(error) if error.raw_os_error().is_some() => error.into(),
            // The other failures to read are those of damaged content, such as a broken gzip stream.
            Cause::Io(_) | Cause::Trace(_) => TraceError::new_err(in_python_terms(&error)),
            Cause::UnknownPolicy { .. } | Cause::Unusable { .. } => PolicyError::new_err(in_python_terms(&error)),
            _ => OptionError::new_err(in_python_terms(&error)),
        })
    }
}

impl<T> ToPython<T> for Result<T, hotseat_lab::Error> {
    fn to_python(self) -> PyResult<T> {
        match self {
            Ok(value) => Ok(value),
            Err(hotseat_lab::Error::Cache(error)) => Err(error).to_python(),
            Err(error) => Err(OptionError::new_err(in_python_terms(&error))),
        }
    }
}

/// An error with its causes. Where its remedy names an option of `hotseat compare`, it names our argument instead.
pub(crate) fn in_python_terms(error: &dyn Error) -> String {
    const ARGUMENTS: [(&str, &str); 14] = [
        ("`--sizes 0 --ram-sizes LIST`", "`ram_sizes` and no `sizes`"),
        ("`--sizes 0`", "`sizes=0`"),
        ("--columns", "`columns`"),
        ("--draw", "`draw`"),
        ("--experts-per-token", "`top_k`"),
        ("--policies", "`policies`"),
        ("`--signals all`", "`scores=` and `look_ahead=` in `hotseat.Trace`"),
        ("`--signals look-ahead`", "`look_ahead=` in `hotseat.Trace`"),
        ("`--signals scores`", "`scores=` in `hotseat.Trace`"),
        ("--ram-sizes", "`ram_sizes`"),
        ("--sizes", "`sizes`"),
        ("--token-mib", "`token_mib`"),
        ("--upload-mib", "`upload_mib`"),
        ("--warmup", "`warmup`"),
    ];
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
        message += &format!(": {cause}");
    }
    for (option, argument) in ARGUMENTS {
        message = message.replace(option, argument);
    }
    message
}

/// Adds a line under an exception's traceback. Python 3.10 has no such notes, and shows the traceback alone.
pub(crate) fn add_note(py: Python, exception: &PyErr, note: String) {
    _ = exception.value(py).call_method1("add_note", (note,));
}
