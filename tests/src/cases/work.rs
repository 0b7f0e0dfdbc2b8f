//! Ordinary work under the presets.
