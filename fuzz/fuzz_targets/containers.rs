//! The legacy stream, the plain pickle, torch's TAR and the safetensors header.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pthrs::fuzzing::safetensors(data);
    // A changed TAR header would otherwise stop at its checksum.
    let mut data = data.to_vec();
    for header in data.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    _ = pthrs::fuzzing::container(&data);
});
