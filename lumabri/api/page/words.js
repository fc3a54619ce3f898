// Numbers and messages, as people read them.

export const number = (value) => value.toLocaleString("en");

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function size(bytes) {
  const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });
  return bytes && bytes < 1e7 ? `${digits(bytes / 1e6, 2)} MB` : `${digits(bytes / 1e9, 3)} GB`;
}

/** The server's messages begin in lower case, and have no full stop. */
export const sentence = (text) => text.replace(/^./, (c) => c.toUpperCase()).replace(/\.?$/, ".");

/** The parts that are given, in one line. */
export const line = (...parts) => parts.filter(Boolean).join(" · ");
