//! The pickle machine, torch's vocabulary and the naming walk, with no container in the way.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = pthrs::fuzzing::pickle(data);
});
