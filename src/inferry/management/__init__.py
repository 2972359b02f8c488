"""Operations on models and workers while they serve. The engine does not depend on this package."""
