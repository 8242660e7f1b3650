// JSON that keeps a seed exact. Seeds go up to 2^63, and a JavaScript number is exact only to 2^53.

export const parseJson = (text) =>
  JSON.parse(
    text,
    (name, value, context = undefined) =>
      name.endsWith("seed") && value > Number.MAX_SAFE_INTEGER && /^\d+$/.test(context?.source)
        ? BigInt(context.source)
        : value,
  );

export const toJson = (data) =>
  // @ts-ignore: TypeScript does not know JSON.rawJSON yet.
  JSON.stringify(data, (_, value) => typeof value === "bigint" ? JSON.rawJSON(String(value)) : value);

export const asSeed = (digits) => Number.isSafeInteger(Number(digits)) ? Number(digits) : BigInt(digits);

export const same = (one, other) => toJson(one) === toJson(other);
