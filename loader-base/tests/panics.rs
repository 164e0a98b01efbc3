//! How a panic becomes an error. The panic hook belongs to the whole process, so this test has a program of its own.

use loader_base::Kind;
use loader_base::error::{foreign, foreign_reader, guarded, silence_panics};

#[test]
fn our_own_panic_has_its_place_and_is_never_called_damage() {
    let usual = std::panic::take_hook();
    silence_panics();
    let errors = [
        guarded::<()>(|| panic!("a slip")),
        foreign(|| panic!("a slip")),
        foreign_reader(|| panic!("a slip")),
    ];
    std::panic::set_hook(usual);
    for error in errors.map(Result::unwrap_err) {
        assert_eq!(error.kind(), Kind::Internal);
        assert!(error.to_string().starts_with(concat!("internal error at ", file!(), ":")), "{error}");
    }
}
