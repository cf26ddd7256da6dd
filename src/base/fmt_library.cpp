// fmt's own functions, compiled once. As headers they would cost every source over three seconds.

#include <fmt/format-inl.h>

// The templates that format.h only declares. Releases differ on whether locale_ref is in `detail`.
FMT_BEGIN_NAMESPACE
using namespace detail;
template std::locale locale_ref::get<std::locale>() const;
template dragonbox::decimal_fp<float> dragonbox::to_decimal<float>(float) noexcept;
template dragonbox::decimal_fp<double> dragonbox::to_decimal<double>(double) noexcept;
template thousands_sep_result<char> detail::thousands_sep_impl<char>(locale_ref);
template char detail::decimal_point_impl<char>(locale_ref);
FMT_END_NAMESPACE
