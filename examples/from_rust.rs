// rustc --edition 2021 from_rust.rs $(pkg-config --libs regard)
use std::ffi::CStr;
use std::mem::size_of;
use std::os::raw::{c_char, c_void};
use std::ptr::null;

#[repr(C)]
struct View {
    size: usize,
    data: *mut c_void,
    dtype: i32,
    rank: i32,
    shape: *const i64,
    strides: *const i64,
}

/// `regard_attention_options`. The fields that this program leaves at 0 are lumped together.
#[repr(C)]
#[derive(Default)]
struct Options {
    size: usize,
    scale: usize,
    causal: i32,
    precision: i32,
    rest: [u64; 18],
}

extern "C" {
    fn regard_attention(q: &View, k: &View, v: &View, out: &View, options: &Options) -> i32;
    fn regard_last_error() -> *const c_char;
}

/// Tokens of one channel whose scores are all 0: each gets the mean of the values so far.
fn running_means(tokens: usize, values: &[f32]) -> Result<Vec<f32>, String> {
    let view = |data: *const f32, shape: &[i64; 2]| View {
        size: size_of::<View>(),
        data: data as *mut c_void,
        dtype: 0,
        rank: 2,
        shape: shape.as_ptr(),
        strides: null(),
    };
    let (zeros, mut means) = (vec![0.0; tokens], vec![0.0; tokens]);
    let (shape, value_shape) = ([tokens as i64, 1], [values.len() as i64, 1]);
    let q = view(zeros.as_ptr(), &shape);
    let v = view(values.as_ptr(), &value_shape);
    let out = view(means.as_mut_ptr(), &shape);
    let options = Options { size: size_of::<Options>(), causal: 1, ..Default::default() };
    unsafe {
        match regard_attention(&q, &q, &v, &out, &options) {
            0 => Ok(means),
            _ => Err(CStr::from_ptr(regard_last_error()).to_string_lossy().into_owned()),
        }
    }
}

fn main() {
    println!("{:?}", running_means(3, &[1.0, 2.0, 3.0]));
    println!("{:?}", running_means(3, &[1.0, 2.0]));
}
