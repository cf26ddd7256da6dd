// Elements, and numbers as people read them. Strings reach the page only as text nodes and attribute values.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const byId = (id) => document.getElementById(id);

const formatCount = (value) => Math.round(value).toLocaleString("en-US");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

const formatExponent = (value, digits) => value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");

function formatNumber(value, digits = 4) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return formatExponent(value, digits);
  if (size >= 10 ** digits) return formatCount(value);
  return value.toLocaleString("en-US", {maximumSignificantDigits: digits});
}

const formatRate = (value, digits = 4) =>
  (value > 0 && value < 1 ? formatExponent : formatNumber)(value, digits);

function withPrefix(value, digits, base, prefixes) {
  const power = Math.max(
    0,
    Math.min(prefixes.length - 1, Math.floor(Math.log2(Math.abs(value)) / Math.log2(base))),
  );
  return formatNumber(value / base ** power, digits) + prefixes[power];
}

function formatShort(value, digits = 4) {
  if (Math.abs(value) < 1e3 || Math.abs(value) >= 1e15) return formatNumber(value, digits);
  return withPrefix(value, digits, 1000, ["", "k", "M", "B", "T"]);
}

const formatBytes = (value, digits = 4) =>
  withPrefix(value, digits, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);

function formatDuration(seconds, digits = 3) {
  if (seconds < 60) return `${formatNumber(seconds, digits)}s`;
  const whole = Math.round(seconds);
  const parts = [
    [Math.floor(whole / 3600), "h"],
    [Math.floor(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  return parts
    .slice(0, whole >= 3600 && digits <= 3 ? 2 : 3)
    .filter(([count]) => count > 0)
    .map(([count, unit]) => count + unit)
    .join(" ");
}

function formatPowerOfTwo(value, digits) {
  const power = Math.log2(value);
  if (value < 2 || !Number.isInteger(power)) return formatShort(value, digits);
  return `2${[...String(power)].map((digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit]).join("")}`;
}

const formatShare = (value, digits = 3) => `${formatNumber(100 * value, digits)}%`;

// The least of 1, 2 and 5 times a power of ten that is at least `rough`.
function roundStride(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
}

function roundStrideOfBytes(rough) {
  const unit = 1024 ** Math.max(0, Math.floor(Math.log2(rough * 4) / 10));
  return Math.max(1, unit * roundStride(rough / unit));
}

function roundStrideOfSeconds(rough) {
  if (rough <= 10) return roundStride(rough);
  return (
    [15, 30, 60, 120, 300, 600, 900, 1800].find((stride) => stride >= rough) ??
    3600 * roundStride(Math.max(1, rough / 3600))
  );
}

// How a quantity is written in a tooltip (`value`) and on an axis (`tick`), and where its ticks go.
const UNITS = {
  number: {value: formatNumber, tick: formatShort, stride: roundStride},
  count: {value: formatCount, tick: formatShort, stride: (rough) => roundStride(Math.max(1, rough))},
  rate: {value: formatRate, tick: formatRate, stride: roundStride},
  scale: {value: (value) => formatNumber(value, 6), tick: formatPowerOfTwo, stride: roundStride, base: 2},
  bytes: {value: formatBytes, tick: formatBytes, stride: roundStrideOfBytes, base: 2},
  seconds: {value: formatDuration, tick: formatDuration, stride: roundStrideOfSeconds},
  ms: {value: (value) => `${formatNumber(value)} ms`, tick: formatNumber, stride: roundStride},
  share: {value: formatShare, tick: formatShare, stride: roundStride},
};
