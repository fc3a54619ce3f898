// Numbers and messages, as people read them.

export const number = (value) => value.toLocaleString("en");

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function size(bytes) {
  if (bytes === 0) return "0 GB";
  return bytes < 1e8 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

/** The server's messages begin in lower case, and have no full stop. */
export const sentence = (text) => text.replace(/^./, (c) => c.toUpperCase()).replace(/\.?$/, ".");

/** The parts that are given, in one line. */
export const line = (...parts) => parts.filter(Boolean).join(" · ");
