//! Policy text to rules to table. Nothing here touches the kernel.
#![forbid(unsafe_code)]
