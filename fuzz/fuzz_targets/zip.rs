//! The ZIP index, local headers and inflation, on raw bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = pthrs::fuzzing::zip(data);
});
