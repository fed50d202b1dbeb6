import js from "@eslint/js";
import globals from "globals";

export default [
  {
    files: ["serve/page/*.js"],
    languageOptions: { globals: globals.browser },
    rules: {
      ...js.configs.recommended.rules,
      eqeqeq: "error",
      "no-eval": "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-unused-vars": ["error", { argsIgnorePattern: "^_$", varsIgnorePattern: "^_$" }],
      // The page never parses HTML. Its content policy would refuse these too, but only when they run.
      "no-restricted-globals": ["error", "DOMParser"],
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "createContextualFragment", "srcdoc"].map(
          (property) => ({ property }),
        ),
      ],
    },
  },
];
